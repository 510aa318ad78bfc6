include(${PROJECT_SOURCE_DIR}/third_party/googletest.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(NOT TARGET oge_writer)
  list(FILTER sources EXCLUDE REGEX writer_test)
endif()
add_executable(onnx_grad_ext_tests ${sources})
oge_configure(onnx_grad_ext_tests OPTIMISE 0 BY_FOLDER)
target_link_libraries(onnx_grad_ext_tests PRIVATE
  oge_internals $<TARGET_NAME_IF_EXISTS:oge_writer> GTest::gmock_main)
add_test(NAME gtest COMMAND onnx_grad_ext_tests)

# Primitives are registered nowhere, so the test of them all gets its list from their definitions.
file(GLOB definitions CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/primitives/*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${definitions})
set(primitives "")
foreach(file IN LISTS definitions)
  file(READ ${file} text)
  string(REGEX MATCHALL "\nconst Primitive (prim::)?[a-z0-9_]+" found "${text}")
  list(TRANSFORM found REPLACE "\nconst Primitive (prim::)?" "")
  list(APPEND primitives ${found})
endforeach()
list(JOIN primitives "," primitives)
set_source_files_properties(primitives_test.cpp PROPERTIES
  COMPILE_DEFINITIONS "OGE_PRIMITIVES=${primitives}")

if(ONNX_GRAD_EXT_PYTHON AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_library(stand_in_gpu MODULE ../stand_in_gpu/device.cpp)
  oge_configure(stand_in_gpu OPTIMISE 0)
  target_link_libraries(stand_in_gpu PRIVATE onnx_grad_ext::torch)
endif()
