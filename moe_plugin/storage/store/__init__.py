"""The store, which keeps packed experts on disk and reads them into RAM on demand."""
