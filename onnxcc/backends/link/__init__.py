"""From object code to a library: object formats, the header and the linker."""
