"""The HTML pages and the comment for a pull request. Nothing here touches a device."""
