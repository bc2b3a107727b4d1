"""Lays out `--help`: the commands by the user's job, and each command's common options before the rest."""

import click

COMMANDS_BY_JOB = {
    "Find out why you waited": ("attach", "run"),
    "Look inside a model": ("live", "profile", "replay"),
    "Make it faster, and prove it": ("tune", "diff", "bench"),
    "Keep watch": ("monitor", "history"),
    "See whether a model fits": ("info",),
    "Check an engine or a file": ("verify", "logits", "tokenize", "micro"),
}
COMMON_OPTIONS = {
    "attach": "--duration --no-dashboard --record --output --full",
    "run": "--record --no-dashboard --duration --show-prompts --output --full",
    "live": "--prompt --tokens --threads --engine --record",
    "profile": "--tokens --threads --engine --runs --record --output --full",
    "tune": "--like --for --budget --concurrency",
    "bench": "--like --concurrency --threads --depth --quality --runs --fail-on-regression",
    "history": "--since --until --server --output",
    "info": "--memory --context --like",
}


def write_commands(group: click.Group, formatter: click.HelpFormatter) -> None:
    name_width = max(map(len, group.commands))
    for job, names in COMMANDS_BY_JOB.items():
        with formatter.section(job):
            formatter.write_dl(
                [(name.ljust(name_width), group.commands[name].get_short_help_str(200)) for name in names]
            )


class Command(click.Command):
    """A command with many options."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        by_flag = {flag: option for option in options for flag in option.opts}
        common = [by_flag[flag] for flag in COMMON_OPTIONS[self.name or ""].split()]
        others = [option for option in options if option not in common]
        for title, some in (("Common options", common), ("More options", others)):
            with formatter.section(title):
                formatter.write_dl([record for option in some if (record := option.get_help_record(ctx))])
