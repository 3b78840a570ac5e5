# Stands in for find_package(ASC): it teaches CMake an ASC language whose compiler is g++ with the host model.
list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
