"""Reading and writing the files that users bring. File libraries load on first use."""
