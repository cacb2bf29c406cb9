"""From text files to packed batches. Only `pax_input` needs Pax."""
