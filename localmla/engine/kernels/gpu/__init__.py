"""The Triton back end. Each module holds kernels and the functions that launch them.

From sm_90 on, a kernel starts while the one before it still runs. Until its `wait`, it may read
only what no kernel of the step writes (weights, positions, the page table), and may write nothing.
"""
