# Exports what the file $1 holds: NAME=VALUE entries that each end with NUL, as /proc gives them.
# Fails unless PATH is among them, since a process that sets its title overwrites its own.
gpusched_import() {
    gpusched_lines=$(od -An -v -tu1 "$1" | LC_ALL=C awk '{
        for (i = 1; i <= NF; i++) {
            if ($i + 0) {
                entry = entry ($i == 39 ? "\047\\\047\047" : sprintf("%c", $i + 0))
                continue
            }
            if (entry ~ /^[A-Za-z_][A-Za-z0-9_]*=/ && entry !~ /^(_|PWD|OLDPWD|SHLVL|TERM)=/)
                print "command export \047" entry "\047"
            entry = ""
        }
    }')
    case $gpusched_lines in *"export 'PATH="*) eval "$gpusched_lines" || : ;; *) false ;; esac
} 2>/dev/null
