//! Borrows the threads of the OpenMP runtime that torch has loaded.
//!
//! After each of torch's operations those threads spin for milliseconds, and would take the cores
//! from any others.
#![allow(unsafe_code)]

use halfbyte::Team;
use std::ffi::{CString, c_uint, c_void};
use std::sync::OnceLock;

type Work<'a> = &'a (dyn Fn() + Sync);
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

static PARALLEL: OnceLock<Option<Parallel>> = OnceLock::new();

/// The team of the runtime that the loaded `library` links to, if there is one.
pub(crate) fn team(library: &str) -> Option<Team> {
    PARALLEL.get_or_init(|| find(&CString::new(library).ok()?)).map(|_| run as Team)
}

#[cfg(unix)]
fn find(library: &CString) -> Option<Parallel> {
    // SAFETY: nothing new is loaded, the handle is never closed, and every OpenMP runtime gives this
    // symbol this signature.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let symbol =
            libc::dlsym(std::ptr::NonNull::new(handle)?.as_ptr(), c"GOMP_parallel".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Parallel>>(symbol)
    }
}

#[cfg(not(unix))]
fn find(_: &CString) -> Option<Parallel> {
    None
}

fn run(threads: usize, mut work: Work) {
    extern "C" fn enter(work: *mut c_void) {
        // SAFETY: this is the pointer that `run` passes, and `run` outlasts the region.
        unsafe { (*work.cast::<Work>())() }
    }
    match PARALLEL.get() {
        // SAFETY: the call returns once every thread has left `enter`.
        Some(Some(parallel)) => unsafe {
            parallel(enter, (&raw mut work).cast(), threads as c_uint, 0)
        },
        _ => work(),
    }
}
