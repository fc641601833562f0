// Compiles only if runtime/xla/abi.h agrees with the header of the installed jaxlib.
#include "runtime/xla/abi.h"
#include "xla/ffi/api/c_api.h"

using namespace maskforge::xla;

#define SAME(ours, field, theirs, their_field)                                       \
  static_assert(offsetof(ours, field) == offsetof(XLA_FFI_##theirs, their_field) && \
                sizeof(ours::field) == sizeof(XLA_FFI_##theirs::their_field))

static_assert(XLA_FFI_API_MAJOR == 0);
static_assert(kMetadataExtension == XLA_FFI_Extension_Metadata);
static_assert(kExecuteStage == XLA_FFI_ExecutionStage_EXECUTE);
static_assert(kArrayAttribute == XLA_FFI_AttrType_ARRAY);
static_assert(kStringAttribute == XLA_FFI_AttrType_STRING);
static_assert(kInt64 == XLA_FFI_DataType_S64);
static_assert(kFailedPrecondition == XLA_FFI_Error_Code_FAILED_PRECONDITION);
static_assert(kCommandBufferCompatible == XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
static_assert(offsetof(MetadataQuery, extension.type) ==
              offsetof(XLA_FFI_Metadata_Extension, extension_base.type));
static_assert(sizeof(Query<int32_t>) >= XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE);
static_assert(sizeof(Query<void*>) >= XLA_FFI_Stream_Get_Args_STRUCT_SIZE);
static_assert(sizeof(NewError) >= XLA_FFI_Error_Create_Args_STRUCT_SIZE);

SAME(Version, major, Api_Version, major_version);
SAME(Version, minor, Api_Version, minor_version);
SAME(Metadata, version, Metadata, api_version);
SAME(Metadata, traits, Metadata, traits);
SAME(MetadataQuery, answer, Metadata_Extension, metadata);
SAME(NewError, message, Error_Create_Args, message);
SAME(NewError, code, Error_Create_Args, errc);
SAME(Query<void*>, context, Stream_Get_Args, ctx);
SAME(Query<void*>, answer, Stream_Get_Args, stream);
SAME(Query<int32_t>, context, DeviceOrdinal_Get_Args, ctx);
SAME(Query<int32_t>, answer, DeviceOrdinal_Get_Args, device_ordinal);
SAME(Api, version, Api, api_version);
SAME(Api, make_error, Api, XLA_FFI_Error_Create);
SAME(Api, get_stream, Api, XLA_FFI_Stream_Get);
SAME(Api, get_device_ordinal, Api, XLA_FFI_DeviceOrdinal_Get);
SAME(Buffer, data, Buffer, data);
SAME(Buffer, rank, Buffer, rank);
SAME(Buffer, shape, Buffer, dims);
SAME(Buffers, count, Args, size);
SAME(Buffers, items, Args, args);
SAME(Buffers, count, Rets, size);
SAME(Buffers, items, Rets, rets);
SAME(Text, data, ByteSpan, ptr);
SAME(Text, size, ByteSpan, len);
SAME(Array, type, Array, dtype);
SAME(Array, count, Array, size);
SAME(Array, data, Array, data);
SAME(Attributes, count, Attrs, size);
SAME(Attributes, kinds, Attrs, types);
SAME(Attributes, names, Attrs, names);
SAME(Attributes, items, Attrs, attrs);
SAME(Frame, api, CallFrame, api);
SAME(Frame, context, CallFrame, ctx);
SAME(Frame, stage, CallFrame, stage);
SAME(Frame, inputs, CallFrame, args);
SAME(Frame, outputs, CallFrame, rets);
SAME(Frame, attributes, CallFrame, attrs);
