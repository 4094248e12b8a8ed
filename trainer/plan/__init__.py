"""From a layer graph to a list of kernel calls: fusion, choices, buffers and buckets."""
