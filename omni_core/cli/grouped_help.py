"""A command whose help lists its flags under headings, in plain text."""

from typing import Any

from typer.core import TyperCommand, TyperOption


class GroupedCommand(TyperCommand):
    """Groups the flags by their `rich_help_panel`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            title = "Arguments"
            if isinstance(parameter, TyperOption):
                title = parameter.rich_help_panel or "Options"
            if row:
                groups.setdefault(title, []).append(row)
        for title, rows in groups.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
