"""Follow a PyTensor graph element by element, to find which effects reach which rows."""
