# shellcheck shell=bash disable=SC2154 # main.sh sets the variables
# The systemd user service.

unit_file=${XDG_CONFIG_HOME:-$HOME/.config}/systemd/user/lucebox.service

need_systemd() {
    systemctl --user show-environment >/dev/null 2>&1 ||
        die "there is no user systemd here: run 'lucebox serve' under tmux or your own supervisor"
}

need_unit() {
    need_systemd
    [[ -f $unit_file ]] || die "the service is not installed: run 'lucebox install'"
}

unit_quoted() {
    local word
    for word; do
        printf ' "%s"' "$(sed 's/[\\"]/\\&/g; s/%/%%/g' <<<"$word")"
    done | cut -c2-
}

# It pins no setting, which would mask later edits of config.toml.
unit_text() {
    local kind=notify
    if [[ $(word_setting runtime native) == docker ]]; then
        kind="exec"$'\n'"ExecStop=-$(unit_quoted "$(command -v docker)") stop -t 40 $container"
    fi
    cat <<EOF
[Unit]
Description=lucebox, a local LLM server

[Service]
Type=$kind
ExecStart=$(unit_quoted "${cli[@]}") serve
Environment=$(unit_quoted "PATH=$PATH" "LUCEBOX_HOME=$home")
# A first start may download and quantise a model.
TimeoutStartSec=infinity
TimeoutStopSec=45
KillMode=mixed
Restart=on-failure
RestartSec=10

[Install]
WantedBy=default.target
EOF
}

# The service will not have this shell's variables.
refuse_unsaved_settings() {
    local name
    for name in runtime model models draft; do
        case $(stored "$name") in "$(setting "$name" "")" | "$(path_setting "$name" "")") continue ;; esac
        die "the service would not see the $name that the environment sets:" \
            "unset it, or run 'lucebox config set $name $(setting "$name" "")'"
    done
}

install_service() {
    need_systemd
    [[ -f $config ]] || "${cli[@]}" configure
    refuse_unsaved_settings
    "${cli[@]}" download-models >/dev/null
    mkdir -p "$(dirname "$unit_file")"
    unit_text >"$unit_file.partial"
    mv "$unit_file.partial" "$unit_file"
    systemctl --user daemon-reload
    systemctl --user enable lucebox
    echo "Installed $unit_file. Next: lucebox start"
    if [[ $(loginctl show-user "$(id -un)" --property=Linger 2>/dev/null) != Linger=yes ]]; then
        echo "lucebox: warning: it runs only while you are logged in, until you run:" \
            "sudo loginctl enable-linger $(id -un)" >&2
    fi
}

uninstall_service() {
    need_unit
    systemctl --user disable --now lucebox
    rm "$unit_file"
    systemctl --user daemon-reload
    echo "Removed $unit_file. The config and the models stay."
}

control_service() {
    need_unit
    exec systemctl --user --no-pager "$1" lucebox
}

show_logs() {
    need_systemd
    exec journalctl --user --unit lucebox --lines 200 "$@"
}

property() { systemctl --user show lucebox --value --property "$1"; }

start_service() {
    local pause=0
    need_unit
    echo "Starting; 'lucebox logs -f' shows how far it is." >&2
    # A native start returns when the model is loaded. A container is watched for early failure.
    if [[ $(property Type) != notify ]]; then pause=10; fi
    if systemctl --user "$1" lucebox && sleep "$pause" && [[ $(property ActiveState) == active ]]; then
        echo "Started. $(property StatusText)"
        return
    fi
    systemctl --user stop lucebox || true # or it would fail again every ten seconds
    journalctl --user --unit lucebox --lines 30 --no-pager >&2 || true
    die "the service did not start"
}
