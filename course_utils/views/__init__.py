"""Pictures for notebooks. Each has its own white ground, so it reads in light and dark themes."""

from course_utils.views.charts import chart, show_histogram, show_tiles, show_timeline
from course_utils.views.diagrams import show_cut, show_graph, show_rewrite
from course_utils.views.text import show_code, show_listing, show_source, show_steps, show_table
