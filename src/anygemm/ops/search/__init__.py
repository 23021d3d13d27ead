"""`nearest` and `distances`: comparing the rows of two matrices."""
