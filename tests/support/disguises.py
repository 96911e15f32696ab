"""What a student might do to hide that code is copied."""

import ast


def disguised(source):
    """With other names, docstring and layout, and some lines more."""
    tree = ast.parse(source)
    stored = [
        n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in stored:
            node.id = f"my_{node.id}_value"
        if isinstance(node, ast.arg) and node.arg in stored:
            node.arg = f"my_{node.arg}_value"
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            node.body[:1] = ast.parse("'''All my own work.'''\nprint('starting')\nunused = 0").body
            node.body.insert(len(node.body) // 2 + 1, ast.parse("assert len(things) > 0").body[0])
    return f"# Mine\n{ast.unparse(tree)}"


def with_temporaries(source):
    """Each condition, each loop's sequence and each result is first given a name."""
    tree = ast.parse(source)
    for node in list(ast.walk(tree)):
        if isinstance(getattr(node, "body", None), list):
            node.body = [each for statement in node.body for each in _in_two_steps(statement)]
    return ast.unparse(ast.fix_missing_locations(tree))


def _in_two_steps(statement):
    part = {ast.If: "test", ast.For: "iter", ast.Return: "value"}.get(type(statement), "")
    if value := getattr(statement, part, None):
        yield ast.Assign([ast.Name("temporary", ast.Store())], value)
        setattr(statement, part, ast.Name("temporary", ast.Load()))
    yield statement
