# What is installed. For Python, the prefix is the package's folder, which lies beside torch's.

include(CMakePackageConfigHelpers)

if(APPLE)
  set(origin "@loader_path")
else()
  set(origin "$ORIGIN")
endif()
set(package_dir lib/cmake/onnx_grad_ext)

set_target_properties(${libraries} PROPERTIES
  INSTALL_RPATH "${origin};${origin}/../../torch/lib" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ${libraries} EXPORT onnx_grad_ext
  LIBRARY DESTINATION lib ARCHIVE DESTINATION lib RUNTIME DESTINATION bin)
install(DIRECTORY csrc/include/ DESTINATION include)

install(EXPORT onnx_grad_ext NAMESPACE onnx_grad_ext:: FILE targets.cmake
  DESTINATION ${package_dir})
configure_file(cmake/onnx_grad_extConfig.cmake.in onnx_grad_extConfig.cmake @ONLY)
write_basic_package_version_file(onnx_grad_extConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES third_party/torch.cmake ${PROJECT_BINARY_DIR}/onnx_grad_extConfig.cmake
  ${PROJECT_BINARY_DIR}/onnx_grad_extConfigVersion.cmake DESTINATION ${package_dir})

if(TARGET onnx-grad-export)
  set_target_properties(onnx-grad-export PROPERTIES
    INSTALL_RPATH "${ONNX_GRAD_EXT_COMMAND_RPATH};${origin}/../lib" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS onnx-grad-export DESTINATION bin COMPONENT command)
endif()

if(ONNX_GRAD_EXT_PYTHON)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "${origin}/lib;${origin}/../torch/lib")
  install(TARGETS _C DESTINATION .)
endif()
