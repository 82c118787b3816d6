//! Results on stdout; progress, notices and errors on stderr.

use anyhow::Context;
use halfbyte_model::Observer;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Without a terminal, a task that lasts reports in plain lines this far apart.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Writes to stdout at once.
pub(crate) fn print(text: impl Display) -> anyhow::Result<()> {
    let mut out = stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).context("cannot write to standard output")
}

pub(crate) fn print_line(text: impl Display) -> anyhow::Result<()> {
    print(format_args!("{text}\n"))
}

/// A size in decimal units.
pub(crate) fn size(bytes: u64) -> String {
    let units = [(1e9, "GB", 2), (1e6, "MB", 1), (1e3, "kB", 1)];
    match units.into_iter().find(|&(unit, ..)| bytes as f64 >= unit) {
        Some((unit, name, digits)) => format!("{:.digits$} {name}", bytes as f64 / unit),
        None => format!("{bytes} B"),
    }
}

#[derive(Default)]
pub(crate) struct Console {
    task: Mutex<Option<Task>>,
}

struct Task {
    /// Draws nothing without a terminal.
    bar: ProgressBar,
    logged: Instant,
}

impl Console {
    fn task(&self) -> MutexGuard<'_, Option<Task>> {
        self.task.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Removes the progress bar.
    pub(crate) fn clear(&self) {
        if let Some(task) = self.task().take() {
            task.bar.finish_and_clear();
        }
    }

    pub(crate) fn error(&self, message: &str) {
        self.clear();
        log(&format!("error: {message}"));
    }
}

/// Messages quote names from files, which must not steer the terminal.
pub(crate) fn printable(message: &str) -> String {
    message.replace(char::is_control, " ")
}

fn log(message: &str) {
    // With stderr gone there is nowhere to complain.
    let _ = writeln!(stderr(), "{}", printable(message));
}

impl Observer for Console {
    fn notice(&self, message: &str) {
        let write = || log(&format!("note: {message}"));
        match &*self.task() {
            Some(task) => task.bar.suspend(write),
            None => write(),
        }
    }

    fn progress(&self, name: &str, done: u64, total: u64) {
        if done == total {
            return self.clear();
        }
        let mut task = self.task();
        let task = task.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%, {eta} left");
            let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = ProgressBar::new(total).with_style(style).with_message(name.to_owned());
            Task { bar, logged: Instant::now() }
        });
        task.bar.set_position(done);
        if task.logged.elapsed() >= LOG_INTERVAL && done > 0 && !stderr().is_terminal() {
            task.logged = Instant::now();
            let left = task.bar.elapsed().mul_f64((total - done) as f64 / done as f64);
            log(&format!("{name}: {}%, {} left", 100 * done / total, HumanDuration(left)));
        }
    }
}
