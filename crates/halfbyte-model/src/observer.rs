//! How long operations report to their caller.

/// Hears of progress, and of anything that is skipped or done differently than asked.
///
/// ```
/// # use halfbyte_model::Observer;
/// # use std::sync::Arc;
/// let observer: Arc<dyn Observer> = Arc::new(|notice: &str| eprintln!("note: {notice}"));
/// ```
pub trait Observer: Send + Sync {
    /// Something that the user should know, in one line.
    fn notice(&self, message: &str);

    /// `done` of `total` units of `task` are complete. The last call has `done == total`.
    fn progress(&self, task: &str, done: u64, total: u64) {
        let _ = (task, done, total);
    }
}

impl<F: Fn(&str) + Send + Sync> Observer for F {
    fn notice(&self, message: &str) {
        self(message);
    }
}

/// Counts a task's progress for an observer.
pub(crate) struct Task<'a> {
    observer: &'a dyn Observer,
    name: String,
    done: u64,
    total: u64,
}

impl<'a> Task<'a> {
    pub(crate) fn start(observer: &'a dyn Observer, name: impl Into<String>, total: u64) -> Self {
        let name = name.into();
        observer.progress(&name, 0, total);
        Self { observer, name, done: 0, total }
    }

    pub(crate) fn advance(&mut self, units: usize) {
        self.set(self.done + units as u64);
    }

    pub(crate) fn set(&mut self, done: u64) {
        let before = std::mem::replace(&mut self.done, done.min(self.total));
        if before != self.done {
            self.observer.progress(&self.name, self.done, self.total);
        }
    }
}

/// Gives one notice for all the names that share a remark.
pub(crate) fn summarize(
    observer: &dyn Observer,
    opening: &str,
    remarks: impl IntoIterator<Item = (String, String)>,
) {
    let mut names = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (name, remark) in remarks {
        names.entry(remark).or_default().push(name);
    }
    for (remark, names) in names {
        let more = match names.len() - 1 {
            0 => String::new(),
            count => format!(" and {count} more like it"),
        };
        observer.notice(&format!("{opening}{}{more}: {remark}", names[0]));
    }
}

/// Passes progress on, and drops notices.
pub(crate) struct OnlyProgress<'a>(pub(crate) &'a dyn Observer);

impl Observer for OnlyProgress<'_> {
    fn notice(&self, _: &str) {}

    fn progress(&self, task: &str, done: u64, total: u64) {
        self.0.progress(task, done, total);
    }
}
