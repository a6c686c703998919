"""From `kernel` IR to machine code, by way of LLVM's text form."""
