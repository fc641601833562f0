# What scikit-build-core puts into the Python package. A wheel holds no symbolic links.
install(PROGRAMS $<TARGET_FILE:maskforge> DESTINATION ${CMAKE_INSTALL_LIBDIR}
        RENAME libmaskforge.so COMPONENT wheel)
install(TARGETS maskforge_command RUNTIME COMPONENT wheel)
if(MASKFORGE_HAS_LLVM)
  install(TARGETS maskforge_llvm LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT wheel)
elseif(MASKFORGE_LLVM)
  message(FATAL_ERROR "The Python package carries the CPU back end, which needs LLVM 14 or later. "
                      "Run scripts/setup, or give pip -Ccmake.define.MASKFORGE_LLVM=OFF")
endif()

set(MASKFORGE_WHEEL_LICENSES "" CACHE PATH "A folder with the licences of what the wheel carries")
if(MASKFORGE_WHEEL_LICENSES)
  install(DIRECTORY ${MASKFORGE_WHEEL_LICENSES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses
          COMPONENT wheel)
endif()
