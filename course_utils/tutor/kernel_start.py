"""`compile-course start` has each kernel run this first, so advice survives a restart."""

from course_utils.tutor.session import watch

watch()
del watch
