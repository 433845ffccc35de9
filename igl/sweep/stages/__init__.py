"""The computation: prepare the states of a group of cells, then fit and measure each cell."""
