# A CMake toolchain that builds for Apple silicon on Linux. The environment variable ZIG names the Zig compiler.

set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER $ENV{ZIG})
set(CMAKE_CXX_COMPILER_ARG1 c++)
set(CMAKE_CXX_COMPILER_TARGET aarch64-macos.11.0)
set(CMAKE_CXX_ARCHIVE_CREATE "\"$ENV{ZIG}\" ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")

# Nothing will run, so the quickest build will do. Zig would otherwise add its sanitizer and debugging information.
set(CMAKE_CXX_FLAGS_INIT "-O0 -g0 -fno-sanitize=undefined")

# macOS has libc++ as a shared library. Zig would compile a copy, which takes twice as long as all our sources.
set(CMAKE_MODULE_LINKER_FLAGS_INIT -nostdlib++)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)

# Zig does not know -bundle, and Python loads a shared library as well. CMake reads this file again after its defaults.
set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)
set(CMAKE_USER_MAKE_RULES_OVERRIDE_CXX ${CMAKE_CURRENT_LIST_FILE})
