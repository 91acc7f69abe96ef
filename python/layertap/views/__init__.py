"""Select, label and sample a store's rows, and read and transform their vectors."""
