"""What a course's nbgrader_config.py calls. Classes are given by name, so that it stays quick."""

from traitlets.config import Config


def use_course_grader(c: Config) -> None:
    """Send nbgrader's `autograde`, `generate_feedback` and `export` through this package."""
    c.Autograde.exporter_class = "autograder.plugins.GradingExporter"
    c.Autograde.sanitize_preprocessors = []
    c.Autograde.autograde_preprocessors = []
    c.GenerateFeedback.exporter_class = "autograder.plugins.FeedbackExporter"
    c.GenerateFeedback.preprocessors = []
    c.ExportApp.plugin_class = "autograder.plugins.TableExport"
