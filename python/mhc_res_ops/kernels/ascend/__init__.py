"""What only Ascend needs: slices, and accesses in the forms that its compiler takes well. See ../target.py."""
