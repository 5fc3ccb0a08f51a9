"""Running packed weights without torch: the hardware, the runtime options and the kernels."""
