"""From a plan to a package: the Program, CUDA sources, CUBINs and the files around them."""
