"""Providers and code generation: from nests to `kernel` IR, to LLVM, to a library."""
