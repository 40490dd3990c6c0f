"""A hook for MkDocs. The manual links to files outside docs/, and this gives each one a page."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)[^)]*\)")


def listing(path: Path) -> str:
    """A file, or the files of a folder, as blocks of code."""
    files = sorted(path.rglob("*.*")) if path.is_dir() else [path]
    parts = [f"---\nsearch:\n  exclude: true\n---\n# {path.relative_to(ROOT).as_posix()}"]
    for file in files:
        if file.suffix in (".py", ".toml", ".md"):
            text = file.read_text(encoding="utf-8")
            parts.append(f'````{file.suffix[1:]} title="{file.name}"\n{text}````')
    return "\n\n".join(parts)


def on_files(files, config):
    pages = files.documentation_pages()
    for name in sorted({name for page in pages for name in OUTSIDE.findall(page.content_string)}):
        files.append(File.generated(config, f"source/{name}.md", content=listing(ROOT / name)))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("source/"):
        return markdown
    return OUTSIDE.sub(r"](source/\1.md)", markdown)
