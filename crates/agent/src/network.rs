//! This machine's network interfaces.

use std::ffi::CStr;
use std::net::{IpAddr, ToSocketAddrs};

/// The name of the interface that has `address`, unless that is loopback.
pub fn interface_of(address: &str) -> Option<String> {
    if address.is_empty() {
        return None;
    }
    let wanted: Vec<IpAddr> = (address, 0)
        .to_socket_addrs()
        .ok()?
        .map(|found| found.ip())
        .filter(|ip| !ip.is_loopback())
        .collect();
    interfaces().into_iter().find(|(_, ip)| wanted.contains(ip)).map(|(name, _)| name)
}

fn interfaces() -> Vec<(String, IpAddr)> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: `getifaddrs` gives a valid list, in which each address is null or of the type that
    // its family names. Nothing from the list is used after it is freed.
    unsafe {
        if libc::getifaddrs(&raw mut first) != 0 {
            return found;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let ip = match entry.ifa_addr.as_ref().map(|address| i32::from(address.sa_family)) {
                Some(libc::AF_INET) => IpAddr::from(
                    (*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes(),
                ),
                Some(libc::AF_INET6) => {
                    IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr)
                }
                _ => continue,
            };
            found.push((CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), ip));
        }
        libc::freeifaddrs(first);
    }
    found
}
