"""Device functions and kernels that several ops share. None of them asks which chip it runs on."""
