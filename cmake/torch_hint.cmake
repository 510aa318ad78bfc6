# Unless told of another libtorch, use the one that Python imports.

if(ONNX_GRAD_EXT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
elseif(NOT TORCH_ROOT)
  find_package(Python QUIET COMPONENTS Interpreter)
endif()

if(Python_Interpreter_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE ONNX_GRAD_EXT_TORCH_HINTS OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  file(TO_CMAKE_PATH "${ONNX_GRAD_EXT_TORCH_HINTS}" ONNX_GRAD_EXT_TORCH_HINTS)
endif()
