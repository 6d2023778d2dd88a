"""The Vulkan back end. Importing it needs nothing of Vulkan."""
