"""The rules of fused attention that hold on every device."""
