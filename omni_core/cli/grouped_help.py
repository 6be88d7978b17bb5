"""A command whose help lists its flags under headings, in plain text."""

from typing import Any

from typer.core import TyperCommand, TyperOption

_OTHER_KINDS = "For other kinds of model"


class GroupedCommand(TyperCommand):
    """Groups the flags by their `rich_help_panel`. Hidden flags are still accepted, and `--help-all` lists them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if any(getattr(parameter, "hidden", False) for parameter in self.params):
            help_text = "Also show the settings for other kinds of model."
            option = TyperOption(
                param_decls=["--help-all"],
                is_flag=True,
                is_eager=True,
                expose_value=False,
                callback=self._show_all,
                help=help_text,
            )
            self.params.append(option)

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

    def _show_all(self, ctx: Any, parameter: object, is_given: bool) -> None:
        if not is_given:
            return
        for option in self.params:
            if isinstance(option, TyperOption) and option.hidden:
                option.hidden = False
                option.rich_help_panel = _OTHER_KINDS
        print(ctx.get_help())
        ctx.exit()
