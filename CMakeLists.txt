cmake_minimum_required(VERSION 3.21)

file(STRINGS csrc/include/onnx_grad_ext/version.h version REGEX "define ONNX_GRAD_EXT_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(onnx_grad_ext VERSION ${version} LANGUAGES CXX)

option(ONNX_GRAD_EXT_PYTHON "Build the extension module, and install as the Python package" OFF)
option(ONNX_GRAD_EXT_TESTS "Build the GoogleTest suite" OFF)
option(ONNX_GRAD_EXT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(ONNX_GRAD_EXT_WRITER AUTO CACHE STRING "Build the ONNX writer and the command: ON, OFF or AUTO")
set(ONNX_GRAD_EXT_COMMAND_RPATH "" CACHE STRING "From setup.py: the folders of its libraries")
set(ONNX_GRAD_EXT_SUBFOLDER . CACHE STRING "From setup.py: where this PyTorch's libraries go")

include(cmake/compiler.cmake)
include(cmake/torch_hint.cmake)
include(third_party/torch.cmake)
if(NOT TARGET onnx_grad_ext::torch)
  message(FATAL_ERROR "${ONNX_GRAD_EXT_TORCH_PROBLEM}")
endif()
message(STATUS "PyTorch ${ONNX_GRAD_EXT_TORCH_VERSION}: ${ONNX_GRAD_EXT_TORCH_LIBDIR}")
include(third_party/onnx.cmake)

function(sources_in result)
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/csrc/")
  list(TRANSFORM ARGN APPEND "/*.cpp")
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# The core comes in three parts, which differ in what they may include and how hard they are
# optimised. An export's time goes into the graph and the passes; the rest runs once a call.
sources_in(sources ir passes backends/onnx)
add_library(oge_graph OBJECT ${sources})
oge_configure(oge_graph OPTIMISE 2 PRECOMPILE cmake/precompiled_std.h)

sources_in(sources primitives ops files)
add_library(oge_rules OBJECT ${sources})
oge_configure(oge_rules OPTIMISE 1 PRECOMPILE cmake/precompiled_std.h)

sources_in(sources backends/aten pipeline staging frontends api plugin)
add_library(oge_torch OBJECT ${sources})
oge_configure(oge_torch OPTIMISE 1 PRECOMPILE cmake/precompiled_torch.h BY_FOLDER)
target_link_libraries(oge_torch PRIVATE onnx_grad_ext::torch)
target_compile_definitions(oge_torch PRIVATE ONNX_GRAD_EXT_BUILDING_CORE)

set(objects $<TARGET_OBJECTS:oge_graph> $<TARGET_OBJECTS:oge_rules>)
if(ONNX_GRAD_EXT_PYTHON)
  # What needs no libtorch is a library of its own, which a wheel holds once for all its releases.
  add_library(oge_common SHARED ${objects})
  set_target_properties(oge_common PROPERTIES OUTPUT_NAME onnx_grad_ext_common EXPORT_NAME common)
  target_link_options(oge_common PRIVATE LINKER:--no-undefined)
  set(common oge_common)
  set(objects "")
endif()
list(APPEND objects $<TARGET_OBJECTS:oge_torch>)
add_library(oge_core SHARED ${objects})
add_library(onnx_grad_ext::core ALIAS oge_core)
set_target_properties(oge_core PROPERTIES OUTPUT_NAME onnx_grad_ext EXPORT_NAME core)
target_include_directories(oge_core INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(oge_core PUBLIC ${common} onnx_grad_ext::torch)
set(libraries oge_core)

# For the bindings and the tests, which use more than the public API. A DLL exports only that.
add_library(oge_internals INTERFACE)
if(WIN32)
  target_link_libraries(oge_internals INTERFACE ${objects} onnx_grad_ext::torch)
  target_compile_definitions(oge_internals INTERFACE ONNX_GRAD_EXT_BUILDING_CORE)
else()
  target_link_libraries(oge_internals INTERFACE oge_core)
endif()

if(TARGET onnx_grad_ext::onnx)
  # libtorch ships protobuf headers of another version, so these files must not see its folders.
  sources_in(sources writer)
  add_library(oge_protobuf OBJECT ${sources})
  oge_configure(oge_protobuf OPTIMISE 1)
  target_link_libraries(oge_protobuf PRIVATE onnx_grad_ext::onnx)
  target_compile_definitions(oge_protobuf PRIVATE ONNX_GRAD_EXT_BUILDING_WRITER)

  add_library(oge_writer SHARED $<TARGET_OBJECTS:oge_protobuf>)
  add_library(onnx_grad_ext::writer ALIAS oge_writer)
  set_target_properties(oge_writer PROPERTIES OUTPUT_NAME onnx_grad_ext_writer EXPORT_NAME writer)
  target_link_libraries(oge_writer PUBLIC oge_core PRIVATE onnx_grad_ext::onnx)
  list(APPEND libraries oge_writer)

  sources_in(sources cli)
  add_executable(onnx-grad-export ${sources})
  oge_configure(onnx-grad-export OPTIMISE 0)
  target_link_libraries(onnx-grad-export PRIVATE oge_writer)
endif()

if(ONNX_GRAD_EXT_PYTHON)
  if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    message(FATAL_ERROR "The Python package needs Linux: only there can it keep the trial runs of "
      "a model from changing your files. Export in WSL or in a container.")
  endif()
  sources_in(sources sandbox)
  add_library(oge_sandbox OBJECT ${sources})
  oge_configure(oge_sandbox OPTIMISE 1)
  set_target_properties(oge_sandbox PROPERTIES CXX_VISIBILITY_PRESET hidden)

  include(third_party/python.cmake)
  sources_in(sources python)
  Python_add_library(_C MODULE WITH_SOABI ${sources})
  oge_configure(_C OPTIMISE 1 BY_FOLDER)
  set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(_C PRIVATE
    oge_internals oge_sandbox onnx_grad_ext::torch_python ${CMAKE_DL_LIBS})
endif()

include(cmake/install.cmake)

if(ONNX_GRAD_EXT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
