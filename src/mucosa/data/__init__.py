"""Every layout that users bring, read into one FrameSet and checked."""
