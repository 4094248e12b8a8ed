"""The state that a job starts from: drawn, or fitted from another model's."""
