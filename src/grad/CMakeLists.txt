target_sources(fusemm PRIVATE adjoints.cpp derivative.cpp extremes.cpp saving.cpp)
