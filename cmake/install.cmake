# What is installed. For Python, the prefix is the package's folder, which lies beside torch's.
# A wheel for several releases of PyTorch has a subfolder for each, with all that links to libtorch.

include(CMakePackageConfigHelpers)

if(APPLE)
  set(origin "@loader_path")
else()
  set(origin "$ORIGIN")
endif()
cmake_path(SET library_dir NORMALIZE ${ONNX_GRAD_EXT_SUBFOLDER}/lib)
set(package_dir ${library_dir}/cmake/onnx_grad_ext)
if(ONNX_GRAD_EXT_SUBFOLDER STREQUAL ".")
  set(to_prefix .)
  set(torch_at_build_time "${ONNX_GRAD_EXT_TORCH_ROOT}")
else()
  set(to_prefix ..)
endif()

# A wheel may be installed anywhere, so it holds no path to the libtorch of its build.
if(ONNX_GRAD_EXT_PYTHON)
  set(torch_libraries "${origin}/../${to_prefix}/../torch/lib")
  set(command_libraries "${ONNX_GRAD_EXT_COMMAND_RPATH}")
  # conda's package has only links to libtorch, which would look for its own libraries beside them.
  if(NOT ONNX_GRAD_EXT_TORCH_ROOT MATCHES "/torch$")
    list(PREPEND torch_libraries "${ONNX_GRAD_EXT_TORCH_LIBDIR}")
    list(PREPEND command_libraries "${ONNX_GRAD_EXT_TORCH_LIBDIR}")
  endif()
else()
  set(torch_libraries "${ONNX_GRAD_EXT_TORCH_LIBDIR}")
  set(command_libraries "${origin}/../lib;${ONNX_GRAD_EXT_TORCH_LIBDIR}")
endif()

set_target_properties(${libraries} PROPERTIES
  INSTALL_RPATH "${origin};${origin}/../${to_prefix}/lib;${torch_libraries}")
install(TARGETS ${libraries} EXPORT onnx_grad_ext
  LIBRARY DESTINATION ${library_dir} ARCHIVE DESTINATION lib RUNTIME DESTINATION bin)
install(DIRECTORY csrc/include/ DESTINATION include)

install(EXPORT onnx_grad_ext NAMESPACE onnx_grad_ext:: FILE targets.cmake
  DESTINATION ${package_dir})
configure_file(cmake/onnx_grad_extConfig.cmake.in onnx_grad_extConfig.cmake @ONLY)
write_basic_package_version_file(onnx_grad_extConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES third_party/torch.cmake ${PROJECT_BINARY_DIR}/onnx_grad_extConfig.cmake
  ${PROJECT_BINARY_DIR}/onnx_grad_extConfigVersion.cmake DESTINATION ${package_dir})

if(TARGET onnx-grad-export)
  # The folder of an onnx that is not the system's, such as conda's.
  get_filename_component(onnx_libraries "${ONNX_DIR}/../.." ABSOLUTE)
  if(NOT onnx_libraries IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
    set_property(TARGET oge_writer APPEND PROPERTY INSTALL_RPATH "${onnx_libraries}")
  endif()
  set_target_properties(onnx-grad-export PROPERTIES INSTALL_RPATH "${command_libraries}")
  install(TARGETS onnx-grad-export DESTINATION ${ONNX_GRAD_EXT_SUBFOLDER}/bin COMPONENT command)
endif()

if(ONNX_GRAD_EXT_PYTHON)
  install(TARGETS oge_common EXPORT onnx_grad_ext LIBRARY DESTINATION lib)
  set_target_properties(_C PROPERTIES INSTALL_RPATH
    "${origin}/lib;${origin}/${to_prefix}/lib;${origin}/${to_prefix}/../torch/lib")
  install(TARGETS _C DESTINATION ${ONNX_GRAD_EXT_SUBFOLDER})
endif()
