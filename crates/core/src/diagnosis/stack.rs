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

fn is_in(stack: &str, paths: &[&str]) -> bool {
    place(stack).is_some_and(|frame| paths.iter().any(|path| frame.contains(path)))
}

/// Whether the rank is inside a call that waits for other ranks or for its GPU. DDP waits within `backward`.
pub fn waits_for_peers(stack: &str) -> bool {
    const WAITING: [&str; 4] =
        ["/torch/autograd/", "/torch/nn/parallel/", "/torch/cuda/", "/torch/amp/"];
    is_in_library_of_peers(stack) || is_in(stack, &WAITING)
}

/// Whether the rank is in code that does little else than wait for other ranks, as in forming a group.
pub(super) fn is_in_library_of_peers(stack: &str) -> bool {
    is_in(stack, &["/torch/distributed/", "/remuster/_training/store.py"])
}

/// Whether the rank waits for a lock file, as PyTorch does while another process builds an extension.
pub(super) fn waits_for_lock(stack: &str) -> bool {
    is_in(stack, &["/torch/utils/file_baton.py", "/filelock/"])
}

/// The innermost line that is not a library's, as `train.py:12`.
pub(super) fn own_line(stack: &str) -> Option<String> {
    const LIBRARIES: [&str; 4] = ["/lib/python3", "-packages/", "/remuster/_", "\"<"];
    let is_own = |frame: &&str| !LIBRARIES.iter().any(|path| frame.contains(path));
    let (file, rest) = frames(stack).find(is_own).or(place(stack))?.split_once("\", line ")?;
    let (file, line) = (file.rsplit(['/', '"']).next()?, rest.split(' ').next()?);
    Some(crate::text::clipped(&format!("{file}:{line}"), 100))
}

/// Of all the threads that a crash has listed, keeps the one that crashed, or else the main one.
pub fn of_crash(text: &str) -> String {
    let threads = || text.split("\n\n").filter(|thread| frames(thread).next().is_some());
    let crashed = threads().find(|thread| thread.starts_with("Current thread"));
    crashed.or(threads().last()).unwrap_or_default().to_owned()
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

/// The frames in the order of a traceback.
pub fn in_call_order(stack: &str) -> String {
    frames(stack).rev().collect::<Vec<_>>().join("\n")
}

pub(super) fn display(stack: &str) -> Option<String> {
    let frames = Some(in_call_order(stack)).filter(|frames| !frames.is_empty())?;
    Some(format!("Stack (most recent call last):\n{frames}"))
}
