"""What a run stores, and what is concluded from it. Nothing here touches a device."""
