#pragma once

// CMakeLists.txt and setup.py read the version from here.
#define ONNX_GRAD_EXT_VERSION "0.3.0"
