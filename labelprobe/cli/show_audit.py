"""What `labelprobe audit` prints."""

from typing import TYPE_CHECKING

from labelprobe.cli.messages import printable
from labelprobe.cli.terminal import console, print_tokens

if TYPE_CHECKING:
    from labelprobe.auditing.result import Audit

MOST_TOKENS = 80


def show_audit(audit: "Audit") -> None:
    out = console()
    out.print(audit.headline, style="bold red" if audit.has_fault else "bold")
    out.print(printable(audit.details), soft_wrap=True)
    if (table := audit.alignment) is not None:
        half = MOST_TOKENS // 2
        if len(table) > MOST_TOKENS:
            table = table.assign(token=table.token.mask(table.position == half, "…"))
            table = table.drop(table.index[half + 1 : -half])
        out.print()
        reads = [at for at, read in enumerate(table.read) if read]
        print_tokens(out, table.layout.iloc[0], table.token.tolist(), table.role.tolist(), reads)
        targets = " ".join(table.target[table.read].head(half))
        out.print(printable(f"»token« is a read position, trained to give: {targets}" if reads else "Nothing is read."))
