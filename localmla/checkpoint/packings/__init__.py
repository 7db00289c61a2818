"""The ways in which files hold a matrix, each brought to a format that the kernels take."""
