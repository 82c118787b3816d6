//! Signals end the process without leaving unfinished output, unless work has claimed Ctrl-C.

use crate::console::Console;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What shells report for a program that Ctrl-C stopped.
const INTERRUPTED: i32 = 130;

static IS_CLAIMED: AtomicBool = AtomicBool::new(false);

/// While this lives, the first Ctrl-C only asks its holder to stop.
pub(crate) struct CtrlC(());

impl CtrlC {
    pub(crate) fn claim() -> Self {
        IS_CLAIMED.store(true, Relaxed);
        Self(())
    }

    pub(crate) fn was_pressed(&self) -> bool {
        !IS_CLAIMED.load(Relaxed)
    }
}

impl Drop for CtrlC {
    fn drop(&mut self) {
        IS_CLAIMED.store(false, Relaxed);
    }
}

pub(crate) fn handle(console: &Arc<Console>) -> anyhow::Result<()> {
    let shared = Arc::clone(console);
    match ctrlc::set_handler(move || {
        if !IS_CLAIMED.swap(false, Relaxed) {
            stop(&shared);
        }
    }) {
        Err(ctrlc::Error::MultipleHandlers) => return Ok(()),
        result => result?,
    }
    #[cfg(unix)]
    handle_others(Arc::clone(console))?;
    Ok(())
}

#[cfg(unix)]
fn handle_others(console: Arc<Console>) -> std::io::Result<()> {
    use signal_hook::consts::{SIGHUP, SIGTERM, SIGXFSZ};
    // Catching this turns a file size limit into a write error, which cleans up after itself.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    let mut endings = signal_hook::iterator::Signals::new([SIGTERM, SIGHUP])?;
    std::thread::Builder::new().spawn(move || endings.forever().next().map(|_| stop(&console)))?;
    Ok(())
}

fn stop(console: &Console) -> ! {
    halfbyte_model::discard_unfinished();
    console.error("interrupted");
    std::process::exit(INTERRUPTED)
}
