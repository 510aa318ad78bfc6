// What marks the public symbols of the two shared libraries.
#pragma once

#if defined(_WIN32)
#define ONNX_GRAD_EXT_EXPORT __declspec(dllexport)
#define ONNX_GRAD_EXT_IMPORT __declspec(dllimport)
// A class with no code of its own. Elsewhere its type must be visible for a handler to match it.
#define ONNX_GRAD_EXT_TYPE
#else
#define ONNX_GRAD_EXT_EXPORT __attribute__((visibility("default")))
#define ONNX_GRAD_EXT_IMPORT ONNX_GRAD_EXT_EXPORT
#define ONNX_GRAD_EXT_TYPE ONNX_GRAD_EXT_EXPORT
#endif

#ifdef ONNX_GRAD_EXT_BUILDING_CORE
#define ONNX_GRAD_EXT_API ONNX_GRAD_EXT_EXPORT
#else
#define ONNX_GRAD_EXT_API ONNX_GRAD_EXT_IMPORT
#endif

#ifdef ONNX_GRAD_EXT_BUILDING_WRITER
#define ONNX_GRAD_EXT_WRITER_API ONNX_GRAD_EXT_EXPORT
#else
#define ONNX_GRAD_EXT_WRITER_API ONNX_GRAD_EXT_IMPORT
#endif
