//! Reads the stacks that Python's `faulthandler` writes, innermost frame first.

fn frames(stack: &str) -> impl DoubleEndedIterator<Item = &str> {
    let lines = if is_uncaught(stack) { "".lines() } else { stack.lines() };
    lines.filter(|line| line.starts_with("  File \""))
}

/// Whether `stack` is the traceback of an uncaught exception, which a rank reports in place of its stack.
pub fn is_uncaught(stack: &str) -> bool {
    stack.starts_with(super::traceback::HEADER)
}

/// Where the rank is, in a form that is equal for ranks at the same place.
pub(super) fn place(stack: &str) -> Option<&str> {
    frames(stack).next()
}

/// Whether the rank is inside a call that waits for other ranks. DDP waits within `backward`.
pub fn waits_for_peers(stack: &str) -> bool {
    const WAITING: [&str; 4] = [
        "/torch/distributed/",
        "/torch/autograd/",
        "/torch/nn/parallel/",
        "/remuster/_training/store.py",
    ];
    place(stack).is_some_and(|frame| WAITING.iter().any(|path| frame.contains(path)))
}

pub fn in_debugger(stack: &str) -> bool {
    const DEBUGGERS: [&str; 3] = ["/bdb.py\"", "/pdb.py\"", "/pydevd.py\""];
    // Only the frames above the program's count: `python -m pdb` is at the bottom of every stack.
    let innermost_first: Vec<&str> = frames(stack).collect();
    let top_level = innermost_first.iter().position(|frame| frame.ends_with("in <module>"));
    innermost_first[..top_level.unwrap_or(innermost_first.len())]
        .iter()
        .any(|frame| DEBUGGERS.iter().any(|file| frame.contains(file)))
}

/// The stack in the order of a traceback.
pub(super) fn display(stack: &str) -> Option<String> {
    let frames: Vec<&str> = frames(stack).rev().collect();
    (!frames.is_empty()).then(|| format!("Stack (most recent call last):\n{}", frames.join("\n")))
}
