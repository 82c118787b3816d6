//! The tokenizers crate panics on some damaged files, when it loads them or only when it uses them.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// Turns a panic in `work` into an error, and keeps its message off stderr.
pub(super) fn contain<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CONTAINED.get() {
                previous(info);
            }
        }));
    });
    IS_CONTAINED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(false);
    outcome.unwrap_or_else(|payload| {
        let literal = payload.downcast_ref::<&str>().copied();
        let why = literal.or(payload.downcast_ref::<String>().map(String::as_str));
        Err(format!("the tokenizer is inconsistent ({:.120})", why.unwrap_or("no reason")).into())
    })
}
