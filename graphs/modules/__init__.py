"""A module of plain PyTorch: read by Dynamo, cut into pieces, and those compiled and captured."""
