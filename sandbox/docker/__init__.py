"""The Docker back end. Importing the package loads neither the SDK nor anything that only Linux has."""
