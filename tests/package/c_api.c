/* The C API, as a C99 program sees it. `c_api DATABASE` also runs layers, on the CPU. */
#include <maskforge/attention_c.h>
#include <maskforge/layer_c.h>
#include <maskforge/maskforge_c.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, __LINE__)
#define OK(call) CHECK((call) == MASKFORGE_OK)
#define REFUSED(call, text) \
  CHECK((call) == MASKFORGE_INPUT_ERROR && strstr(maskforge_last_error(), text) != NULL)

static void check(int passed, int line) {
  if (passed) return;
  fprintf(stderr, "c_api.c:%d failed; the last error is: %s\n", line, maskforge_last_error());
  exit(1);
}

static const maskforge_shape kShape = {4, 4};
static const maskforge_shape kBlock = {2, 2};
static const int64_t kRowStart[] = {0, 1, 2};
static const int64_t kBatches[] = {2};
static const float kX[] = {1, 2, 3, 4, 0, 0, 0, 1};
static const float kValues[] __attribute__((aligned(16))) = {1, 2, 3, 4, 5, 6, 7, 8};
static char workspace[1 << 20] __attribute__((aligned(256)));

static maskforge_mask* mask_of(int32_t first, int32_t second) {
  const int32_t columns[] = {first, second};
  maskforge_mask* mask = NULL;
  OK(maskforge_mask_create(kShape, kBlock, kRowStart, columns, &mask));
  return mask;
}

static int equal(const float* got, const float* wanted) {
  for (int i = 0; i < 8; ++i) {
    if (got[i] != wanted[i]) return 0;
  }
  return 1;
}

static void* fail_in_another_thread(void* unused) {
  maskforge_mask* mask = NULL;
  CHECK(*maskforge_last_error() == '\0');
  REFUSED(maskforge_mask_load("/no/such.npy", NULL, &mask), "/no/such.npy");
  return unused;
}

static void test_errors(void) {
  const int32_t outside[] = {0, 2};
  maskforge_mask* mask = NULL;
  REFUSED(maskforge_mask_create(kShape, kBlock, kRowStart, outside, NULL), "null");
  REFUSED(maskforge_mask_create(kShape, kBlock, NULL, outside, &mask), "row_start");
  REFUSED(maskforge_mask_create(kShape, (maskforge_shape){0, 0}, NULL, NULL, &mask), "block");
  REFUSED(maskforge_linear_run(NULL, NULL), "null");
  REFUSED(maskforge_mask_create(kShape, kBlock, kRowStart, outside, &mask), "column 2");
  CHECK(mask == NULL);
  maskforge_mask_destroy(mask);

  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, fail_in_another_thread, NULL) == 0);
  CHECK(pthread_join(thread, NULL) == 0);
  CHECK(strstr(maskforge_last_error(), "column 2") != NULL);
}

static void test_structs_of_other_releases(void) {
  maskforge_mask* mask = NULL;
  struct {
    maskforge_pattern known;
    int64_t added;
  } newer = {{.struct_size = sizeof newer,
              .name = "uniform",
              .shape = {64, 64},
              .block = {8, 8},
              .share = 0.25},
             1};
  REFUSED(maskforge_mask_generate(&newer.known, &mask), "does not have");
  newer.added = 0;
  OK(maskforge_mask_generate(&newer.known, &mask));
  maskforge_mask_info whole = {.struct_size = sizeof whole};
  OK(maskforge_mask_get_info(mask, &whole));
  CHECK(whole.blocks == 16 && whole.grid.rows == 8 && whole.row_start[8] == 16);

  /* An older caller has no seed, and no field from `blocks` on. */
  maskforge_pattern older = newer.known;
  older.struct_size = offsetof(maskforge_pattern, seed);
  older.seed = 5;
  maskforge_mask* same = NULL;
  OK(maskforge_mask_generate(&older, &same));
  maskforge_mask_info info = {.struct_size = offsetof(maskforge_mask_info, blocks), .blocks = -7};
  OK(maskforge_mask_get_info(same, &info));
  CHECK(info.block.cols == 8 && info.blocks == -7);
  info.struct_size = sizeof info;
  OK(maskforge_mask_get_info(same, &info));
  CHECK(strcmp(info.hash, whole.hash) == 0);

  older.struct_size = 0;
  REFUSED(maskforge_mask_generate(&older, &same), "struct_size");
  maskforge_mask_destroy(same);
  maskforge_mask_destroy(mask);
}

static maskforge_library* library_of(const char* database, int on_miss) {
  const maskforge_library_options options = {
      .struct_size = sizeof options, .database = database, .device = "cpu", .on_miss = on_miss};
  maskforge_library* library = NULL;
  OK(maskforge_library_create(&options, &library));
  return library;
}

static void test_inference(const char* database) {
  maskforge_mask* mask = mask_of(0, 1);
  maskforge_linear* layer = NULL;
  maskforge_linear_options options = {
      .struct_size = sizeof options, .batches = kBatches, .batch_count = 1};
  maskforge_library* library = library_of(database, MASKFORGE_ON_MISS_FAIL);
  REFUSED(maskforge_linear_create(library, mask, &options, &layer), "dtype");
  options.dtype = MASKFORGE_F32;
  CHECK(maskforge_linear_create(library, mask, &options, &layer) == MASKFORGE_MISS);
  maskforge_library_destroy(library);

  library = library_of(database, MASKFORGE_ON_MISS_HEURISTIC);
  options.activation = 99;
  REFUSED(maskforge_linear_create(library, mask, &options, &layer), "activation");
  options.activation = MASKFORGE_RELU;
  OK(maskforge_linear_create(library, mask, &options, &layer));
  maskforge_library_destroy(library);
  maskforge_mask_destroy(mask);

  maskforge_kernel_info kernel = {.struct_size = sizeof kernel};
  OK(maskforge_linear_get_kernel(layer, 0, &kernel));
  CHECK(kernel.batch == 2 && kernel.origin == MASKFORGE_ORIGIN_HEURISTIC && *kernel.miss != '\0');
  REFUSED(maskforge_linear_get_kernel(layer, 1, &kernel), "no kernel 1");

  const maskforge_values values = {sizeof values, kValues, MASKFORGE_F32, 3, {2, 2, 2}};
  maskforge_weights* weights = NULL;
  OK(maskforge_linear_pack(layer, &values, NULL, &weights));
  float y[8];
  maskforge_linear_operands operands = {.struct_size = sizeof operands,
                                        .workspace = workspace,
                                        .workspace_bytes = sizeof workspace,
                                        .batch = 2,
                                        .x = kX,
                                        .weights = weights,
                                        .y = y};
  OK(maskforge_linear_run(layer, &operands));
  CHECK(equal(y, (float[]){5, 11, 39, 53, 0, 0, 6, 8}));
  maskforge_linear* fresh = NULL;
  OK(maskforge_linear_refresh(layer, &fresh));
  maskforge_linear_destroy(layer);
  operands.x_stride = MASKFORGE_BROADCAST;
  OK(maskforge_linear_run(fresh, &operands));
  CHECK(equal(y, (float[]){5, 11, 39, 53, 5, 11, 39, 53}));
  maskforge_linear_destroy(fresh);
  maskforge_weights_destroy(weights);
}

static void test_norm(const char* database) {
  maskforge_library* library = library_of(database, MASKFORGE_ON_MISS_HEURISTIC);
  maskforge_mask* mask = mask_of(0, 1);
  const maskforge_linear_options options = {.struct_size = sizeof options,
                                            .batches = kBatches,
                                            .batch_count = 1,
                                            .dtype = MASKFORGE_F32,
                                            .norm = MASKFORGE_RMS_NORM};
  maskforge_linear* layer = NULL;
  OK(maskforge_linear_create(library, mask, &options, &layer));
  const maskforge_values values = {sizeof values, kValues, MASKFORGE_F32, 3, {2, 2, 2}};
  maskforge_weights* weights = NULL;
  OK(maskforge_linear_pack(layer, &values, NULL, &weights));

  const float x[] = {1, -1, 1, -1, 1, 5, 5, 1};
  const float gain[] = {4, 4, 4, 4};
  float normed[8];
  float y[8];
  maskforge_linear_operands operands = {.struct_size = sizeof operands,
                                        .workspace = workspace,
                                        .workspace_bytes = sizeof workspace,
                                        .batch = 2,
                                        .x = x,
                                        .weights = weights,
                                        .y = y,
                                        .norm_weight = gain,
                                        .normed = normed};
  REFUSED(maskforge_linear_run(layer, &operands), "epsilon");
  operands.epsilon = 3;
  OK(maskforge_linear_run(layer, &operands));
  CHECK(equal(normed, (float[]){2, -2, 2, -2, 1, 5, 5, 1}));
  CHECK(equal(y, (float[]){-2, -2, -2, -2, 11, 23, 31, 43}));

  maskforge_linear_options deferred = options;
  deferred.norm_deferred = 1;
  deferred.next_norm = MASKFORGE_RMS_NORM;
  maskforge_linear* both_ends = NULL;
  OK(maskforge_linear_create(library, mask, &deferred, &both_ends));
  const float squares[] = {4, 52};
  float next_squares[2];
  operands.norm_weight = operands.normed = NULL;
  operands.x_statistics = squares;
  operands.next_weight = gain;
  operands.weighted = normed;
  operands.y_statistics = next_squares;
  OK(maskforge_linear_run(both_ends, &operands));
  CHECK(equal(normed, (float[]){-2, -2, -2, -2, 11, 23, 31, 43}));
  CHECK(next_squares[0] == 1 && next_squares[1] == 216.25F);

  maskforge_linear_destroy(both_ends);
  maskforge_weights_destroy(weights);
  maskforge_linear_destroy(layer);
  maskforge_mask_destroy(mask);
  maskforge_library_destroy(library);
}

static void test_training(const char* database) {
  maskforge_library* library = library_of(database, MASKFORGE_ON_MISS_HEURISTIC);
  maskforge_mask* first = mask_of(0, 1);
  maskforge_mask* second = mask_of(1, 0);
  const maskforge_live_options options = {
      .struct_size = sizeof options, .batches = kBatches, .batch_count = 1, .dtype = MASKFORGE_F32};
  maskforge_live* layer = NULL;
  OK(maskforge_live_create(library, first, &options, &layer));
  OK(maskforge_live_set_mask(layer, second));
  maskforge_live_info info = {.struct_size = sizeof info};
  OK(maskforge_live_get_info(layer, MASKFORGE_WEIGHT_GRADIENT, &info));
  CHECK(info.capacity == 2 && info.kernel_count == 1);
  REFUSED(maskforge_live_get_info(layer, 3, &info), "not one pass");

  float out[8] __attribute__((aligned(16)));
  const maskforge_forward_operands forward = {
      sizeof forward, NULL, workspace, sizeof workspace, 2, kX, 0, kValues, NULL, out, 0};
  OK(maskforge_live_forward(layer, &forward));
  CHECK(equal(out, (float[]){11, 25, 17, 23, 2, 4, 0, 0}));
  const maskforge_input_gradient_operands dx = {
      sizeof dx, NULL, workspace, sizeof workspace, 2, kX, 0, kValues, out, 0};
  OK(maskforge_live_input_gradient(layer, &dx));
  CHECK(equal(out, (float[]){43, 50, 7, 10, 7, 8, 0, 0}));
  const maskforge_weight_gradient_operands dw = {
      sizeof dw, NULL, workspace, sizeof workspace, 2, kX, 0, kX, 0, out, 1};
  OK(maskforge_live_weight_gradient(layer, &dw));
  CHECK(equal(out, (float[]){43 + 3, 50 + 4, 7 + 6, 10 + 8, 7 + 3, 8 + 6, 4, 8}));

  REFUSED(maskforge_live_set_mask_slots(layer, second, NULL), "slots is null");
  REFUSED(maskforge_live_set_mask_slots(layer, second, (int32_t[]){1, 1}), "both have slot 1");
  OK(maskforge_live_set_mask_slots(layer, second, (int32_t[]){1, 0}));
  OK(maskforge_live_forward(layer, &forward));
  CHECK(equal(out, (float[]){39, 53, 5, 11, 6, 8, 0, 0}));

  maskforge_live_destroy(layer);
  maskforge_mask_destroy(first);
  maskforge_mask_destroy(second);
  maskforge_library_destroy(library);
}

/* With equal scores, a causal query gives the mean of the values so far. */
static void test_attention(const char* database) {
  maskforge_library* library = library_of(database, MASKFORGE_ON_MISS_HEURISTIC);
  const maskforge_pattern pattern = {
      .struct_size = sizeof pattern, .name = "causal", .shape = {32, 32}, .block = {16, 16}};
  maskforge_mask* mask = NULL;
  OK(maskforge_mask_generate(&pattern, &mask));
  const maskforge_mask* masks[] = {mask};
  const maskforge_attention_options options = {.struct_size = sizeof options,
                                               .dtype = MASKFORGE_F32,
                                               .threads = 1,
                                               .heads = 2,
                                               .head_size = 2,
                                               .causal = 1};
  maskforge_attention* layer = NULL;
  OK(maskforge_attention_create(library, masks, 1, &options, &layer));

  const float zeros[8] = {0};
  float out[8];
  maskforge_attention_operands operands = {.struct_size = sizeof operands,
                                           .workspace = workspace,
                                           .sequences = 1,
                                           .queries = 2,
                                           .keys = 2,
                                           .q = {.data = zeros},
                                           .k = {.data = kX},
                                           .v = {.data = kValues},
                                           .o = {.data = out}};
  REFUSED(maskforge_attention_forward(layer, &operands), "workspace");
  OK(maskforge_attention_get_workspace_bytes(layer, MASKFORGE_ATTENTION_FORWARD, &operands,
                                             &operands.workspace_bytes));
  CHECK(operands.workspace_bytes <= sizeof workspace);
  OK(maskforge_attention_forward(layer, &operands));
  CHECK(equal(out, (float[]){1, 2, 2, 3, 5, 6, 6, 7}));
  REFUSED(maskforge_attention_backward(layer, &operands), "requested without");

  maskforge_attention_destroy(layer);
  maskforge_mask_destroy(mask);
  maskforge_library_destroy(library);
}

/* Two experts with a bias, of which each takes one row. */
static void test_by_name(const char* database) {
  maskforge_library* library = library_of(database, MASKFORGE_ON_MISS_HEURISTIC);
  maskforge_mask* mask = mask_of(0, 1);
  const maskforge_mask* masks[] = {mask, mask};
  maskforge_layer* first = NULL;
  REFUSED(maskforge_layer_create(library, "{}", masks, 1, &first), "no dtype");
  REFUSED(maskforge_layer_create(library, "{\"bais\": true}", masks, 1, &first), "'bais'");
  REFUSED(maskforge_layer_create(library, "{\"causal\": true}", masks, 1, &first), "not apply");
  const char* settings =
      "{\"op\": \"experts\", \"dtype\": \"f32\", \"bias\": true, \"batches\": [2]}";
  REFUSED(maskforge_layer_create(library, settings, NULL, 0, &first), "one mask");
  OK(maskforge_layer_create(library, settings, masks, 2, &first));
  maskforge_layer* layer = NULL;
  OK(maskforge_layer_refresh(first, &layer));
  maskforge_layer_destroy(first);
  REFUSED(maskforge_layer_set_masks(layer, masks, 2, NULL), "cannot change");

  maskforge_binding* binding = NULL;
  REFUSED(maskforge_layer_bind(layer, "forward", "batch q", &binding), "no operand 'q'");
  REFUSED(maskforge_layer_bind(layer, "input_gradient", "batch", &binding), "requested without");
  OK(maskforge_layer_bind(layer, "forward", "y batch ends x bias values workspace workspace_bytes",
                          &binding));
  maskforge_binding* chained = NULL;
  OK(maskforge_layer_bind(layer, "forward", "chained", &chained));
  maskforge_layer_destroy(layer);

  static const float kBoth[]
      __attribute__((aligned(16))) = {1, 2, 3, 4, 5, 6, 7, 8, 8, 7, 6, 5, 4, 3, 2, 1};
  const float bias[] = {1, 1, 1, 1, 10, 20, 30, 40};
  const int32_t ends[] = {1, 2};
  float out[8];
  maskforge_operand operands[] = {
      {out},  {.integer = 2}, {ends},      {kX},
      {bias}, {kBoth},        {workspace}, {.integer = sizeof workspace}};
  size_t bytes = 0;
  OK(maskforge_binding_get_workspace_bytes(binding, operands, &bytes));
  CHECK(bytes <= sizeof workspace);
  OK(maskforge_binding_launch(binding, operands));
  CHECK(equal(out, (float[]){6, 12, 40, 54, 10, 20, 33, 41}));
  operands[2].pointer = NULL;
  REFUSED(maskforge_binding_launch(binding, operands), "ends is null");
  maskforge_binding_destroy(binding);
  REFUSED(maskforge_binding_launch(chained, &operands[1]), "can be chained");

  maskforge_binding_destroy(chained);
  maskforge_mask_destroy(mask);
  maskforge_library_destroy(library);
}

/* With Q at zero, a query takes the mean of the values in its own blocks. */
static void test_token_lists(const char* database) {
  maskforge_library* library = library_of(database, MASKFORGE_ON_MISS_HEURISTIC);
  const int64_t none[] = {0, 0};
  maskforge_mask* mask = NULL;
  OK(maskforge_mask_create((maskforge_shape){16, 32}, (maskforge_shape){16, 16}, none, NULL,
                           &mask));
  const maskforge_mask* masks[] = {mask};
  const char* settings =
      "{\"op\": \"token_attention\", \"dtype\": \"f32\", \"head_size\": 1, \"list_length\": 2}";
  maskforge_layer* layer = NULL;
  OK(maskforge_layer_create(library, settings, masks, 1, &layer));
  maskforge_binding* binding = NULL;
  REFUSED(maskforge_layer_bind(layer, "forward", "indices", &binding), "no operand 'indices'");
  OK(maskforge_layer_bind(layer, "forward",
                          "q k v o lists sequences queries keys workspace workspace_bytes",
                          &binding));

  const float zeros[32] = {0};
  const float values[32] = {[0] = 16, [16] = 64};
  const int32_t lists[] = {0, -1, 1, 1, 1, 0, -1, 7, 0, 0, -1, 1, 0, 1, -1, -1};
  float out[8];
  maskforge_operand operands[] = {
      {zeros},        {zeros},        {values},        {out},       {lists},
      {.integer = 1}, {.integer = 8}, {.integer = 32}, {workspace}, {.integer = sizeof workspace}};
  OK(maskforge_binding_launch(binding, operands));
  CHECK(equal(out, (float[]){1, 4, 2.5F, 0, 1, 4, 2.5F, 0}));

  maskforge_binding_destroy(binding);
  maskforge_layer_destroy(layer);
  maskforge_mask_destroy(mask);
  maskforge_library_destroy(library);
}

/* The one query keeps its own block, and the one of the highest key. */
static void test_selection(const char* database) {
  maskforge_library* library = library_of(database, MASKFORGE_ON_MISS_HEURISTIC);
  const int64_t none[] = {0, 0};
  maskforge_mask* mask = NULL;
  OK(maskforge_mask_create((maskforge_shape){16, 64}, (maskforge_shape){16, 16}, none, NULL,
                           &mask));
  const maskforge_mask* masks[] = {mask};
  maskforge_layer* layer = NULL;
  OK(maskforge_layer_create(
      library, "{\"op\": \"selection\", \"dtype\": \"f32\", \"head_size\": 1}", masks, 1, &layer));
  maskforge_binding* binding = NULL;
  OK(maskforge_layer_bind(
      layer, "forward",
      "q k counts indices list_pitch count sequences queries keys workspace workspace_bytes",
      &binding));

  const float query = 1;
  const float keys[64] = {[20] = 1, [50] = 2};
  int32_t count = 0;
  int32_t indices[3];
  maskforge_operand operands[] = {{&query},
                                  {keys},
                                  {&count},
                                  {indices},
                                  {.integer = 3},
                                  {.integer = 2},
                                  {.integer = 1},
                                  {.integer = 1},
                                  {.integer = 64},
                                  {workspace},
                                  {.integer = sizeof workspace}};
  OK(maskforge_binding_launch(binding, operands));
  CHECK(count == 2 && indices[0] == 0 && indices[1] == 3 && indices[2] == -1);

  maskforge_binding_destroy(binding);
  maskforge_layer_destroy(layer);
  maskforge_mask_destroy(mask);
  maskforge_library_destroy(library);
}

int main(int argc, char** argv) {
  test_errors();
  test_structs_of_other_releases();
  if (argc > 1) {
    test_inference(argv[1]);
    test_norm(argv[1]);
    test_training(argv[1]);
    test_attention(argv[1]);
    test_by_name(argv[1]);
    test_token_lists(argv[1]);
    test_selection(argv[1]);
  }
  return 0;
}
